"""The half that runs on the host: the reporter, its pace, and the delivery of records to loggers."""
