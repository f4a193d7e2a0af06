VERSION = "0.2.0"
FORMAT = 3  # of stores and results
