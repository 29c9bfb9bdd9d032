"""The routes of the text and picture tasks, one module for each API whose clients they answer."""
