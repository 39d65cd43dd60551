"""Every command, report and snapshot as a typed record, and the bytes that they become."""
