"""The experiments behind the notebooks: a folder for each notebook, and a module for each topic."""
