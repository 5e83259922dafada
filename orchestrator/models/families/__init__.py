"""What particular models need beyond transformers. A family has one `Family` record, which `table` lists."""
