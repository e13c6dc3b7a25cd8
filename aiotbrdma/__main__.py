from aiotbrdma._cli import main

main()
