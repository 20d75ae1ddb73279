"""The built-in maps, one module for each family of models. Every `Dialect` in a module here is found."""
