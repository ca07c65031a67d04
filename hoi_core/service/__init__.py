"""The HTTP service: its jobs, their scheduling and the API. The workers behind it may be anywhere."""
