"""From a file as people save it to a table, its days, its numbers and its neurons."""
