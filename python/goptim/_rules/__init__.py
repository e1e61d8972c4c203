"""The description of each optimizer, apart from its class. Importing one defines no optimizer."""
