"""One module per subcommand, each with a function of its own name. They import torch and rich only when run."""
