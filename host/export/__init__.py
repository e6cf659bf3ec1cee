"""Writing results as CSV, Parquet, FCS and NetCDF."""
