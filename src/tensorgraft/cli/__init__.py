"""The command line: arguments in, reports rendered."""
