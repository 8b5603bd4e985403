"""From a trace of hyperparameters to conditionals, labelled results and files."""
