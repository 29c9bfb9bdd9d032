"""What each route means, whichever transport it came by."""
