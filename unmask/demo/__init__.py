"""The built-in toy model `demo`: its checkpoint, and the tasks that it was trained on."""
