"""Works out which column feeds which tensor of a model, and in what shape."""
