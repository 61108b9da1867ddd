"""The IR's ops. Each is one record, of a class in `record.py`, in the module for its family."""
