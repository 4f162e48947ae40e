"""Rules in which a sparse tensor's entries are added."""
