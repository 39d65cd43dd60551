"""What the predictor, the evaluator and the Spark ML model share."""
