"""Taking what buoys send into the store on shore."""
