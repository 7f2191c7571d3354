"""Plans, runs and reports studies: tables of experiments, each over several seeds."""
