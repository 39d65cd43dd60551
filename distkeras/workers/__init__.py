"""The loops that workers run, one for each family of trainer. They import no backend."""
