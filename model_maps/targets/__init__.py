"""What `export --to` writes for each framework: the rules that it runs backwards, and the settings."""
