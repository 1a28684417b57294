"""The search for witnesses."""
