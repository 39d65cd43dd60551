"""All that knows Spark: the session, DataFrames, and the job whose tasks are the workers."""
