from transcript_admin.cli import main

main()
