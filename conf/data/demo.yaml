type: demo
