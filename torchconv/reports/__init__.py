"""`explain` and `profile`. `import torchconv` loads them on first use."""
