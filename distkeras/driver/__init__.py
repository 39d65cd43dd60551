"""The driver's side of a run. It takes a spec and a launcher, and knows no trainer, no Spark and no backend."""
