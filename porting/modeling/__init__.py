"""All that is asked of transformers. Its private names are imported only in this package."""
