"""Users' models behind one calling convention."""
