"""Tasks, which know how the components of a model are called for one sample."""
