"""The one way in for a DataFrame: its columns are checked, and its rows leave as Arrow."""
