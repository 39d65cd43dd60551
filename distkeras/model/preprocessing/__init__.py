"""The preprocessing that a model brings along: Keras's adapted layers, and keras-hub's preprocessors."""
