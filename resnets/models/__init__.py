"""Networks: their description, and the Linen modules that run it."""
