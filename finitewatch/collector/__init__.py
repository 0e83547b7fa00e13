"""Takes messages off the socket, checks them, journals them and answers."""
