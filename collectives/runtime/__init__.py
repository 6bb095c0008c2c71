"""The pipeline of a call: flatten, describe, plan, differentiate, run and unflatten."""
