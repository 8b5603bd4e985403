"""The PyMC side. It is imported only when a model is built, since importing PyMC sets options."""
