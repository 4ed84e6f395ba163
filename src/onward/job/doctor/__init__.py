"""`onward doctor`: checks what a long run will depend on at this site."""
