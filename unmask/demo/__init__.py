"""The built-in toy models: their checkpoints, and the tasks that they were trained on."""
