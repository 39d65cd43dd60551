"""All that knows Spark sessions: slots, addresses, launching and cancelling, the task, and shipping code."""
