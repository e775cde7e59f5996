"""One module or package for each vendor, and one for users' files. Vendor types stay inside their own."""
