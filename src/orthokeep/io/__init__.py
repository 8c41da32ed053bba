"""Files: atomic writes, the tensor file, tables and HTML pages."""
