from edge.acquire.file_formats import RowReader as RowReader  # SHIM
from edge.acquire.file_formats import StoredArray as StoredArray  # SHIM
