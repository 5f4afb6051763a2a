"""Every option, declared once. The flags, the keys of the project file and the API's keywords all come from here."""
