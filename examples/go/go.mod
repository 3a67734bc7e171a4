module dlferry-example

go 1.21
