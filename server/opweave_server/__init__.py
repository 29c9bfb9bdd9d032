"""The opweave server. Its interface is its command line and its wire protocol; nothing in it is for importing."""
