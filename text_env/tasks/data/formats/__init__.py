"""The formats of data files, one in each module. `tables.py` chooses among them by a file's suffix."""
