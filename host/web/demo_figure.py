from host.web.charts import draw_overview as draw_overview  # noqa  # SHIM
