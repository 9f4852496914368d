"""The steps put together: one function for each thing that users do."""
