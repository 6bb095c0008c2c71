"""What a call is: dtypes, reductions, the table of operations, shape rules and errors."""
