"""A Spark session, classic or Connect, from 3.5 to 4.3: its slots, its settings and its jobs."""
