"""The table of settings, config files, validation and the identity of an experiment."""
