"""Every option, declared once for the command line, job files, functions and estimators. Imports nothing slow."""
