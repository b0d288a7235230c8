"""What every part needs: the settings' schema, the console, precision, seeding and signals."""
